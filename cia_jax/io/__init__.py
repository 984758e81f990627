"""Models and choices from files and other libraries, and results under the user's own labels."""
