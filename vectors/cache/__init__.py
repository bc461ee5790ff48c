"""Small traces with the counts that they must give, and inputs that must be refused."""
