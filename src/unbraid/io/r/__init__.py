"""R's own files, `.rds` and `.RData`. R is not needed, and none of the code that such a file may hold is run."""
