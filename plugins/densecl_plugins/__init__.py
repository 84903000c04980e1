"""The built-in methods, one a file. They use only what `densecl` exports."""
