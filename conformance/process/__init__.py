"""Starting, driving and stopping the commands and services under test, for every suite."""
