"""What a model is: its manifest, its graph, and the inputs that it takes."""
