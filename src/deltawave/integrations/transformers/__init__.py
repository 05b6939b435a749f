"""`deltawave.patch`: Hugging Face models on deltawave."""
