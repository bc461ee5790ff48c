"""Shows results: the report in the terminal and as JSON, HTML and JUnit, and all tables and plots."""
