"""The faulty servers, by section."""
