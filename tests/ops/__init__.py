"""Generic suites: every test here runs for each record of tests/table."""
