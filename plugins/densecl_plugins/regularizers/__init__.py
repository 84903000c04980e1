"""One method a file, beside what several of them share: the example memory and the path integral."""
