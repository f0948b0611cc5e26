"""The decoder behind the command line. Only `compiler/` needs TVM's compiler library."""
