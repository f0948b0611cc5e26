"""From a decoder's description to a shared library. Importing these needs TVM's compiler."""
