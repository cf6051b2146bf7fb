"""A folder for each op, with its declaration, its reference and its cases. Tools find the ops by listing them."""
