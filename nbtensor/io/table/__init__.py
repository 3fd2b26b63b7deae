"""Files of labelled rows, as ids and numbers: tables through pyarrow, and LibSVM, libffm and Vowpal Wabbit text."""
