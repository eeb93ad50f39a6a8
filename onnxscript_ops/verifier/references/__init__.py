"""The sides that are taken to be right: the model, its captured program, or another runtime."""
