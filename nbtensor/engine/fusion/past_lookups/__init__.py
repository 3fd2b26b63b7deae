"""Moving a function of each row of a table past a lookup, so that it costs the rows in use."""
