"""The test suite, whose directories mirror the packages of healthmon."""
