"""A model as C source or as an object file, behind one header. Both come from the native plan."""
