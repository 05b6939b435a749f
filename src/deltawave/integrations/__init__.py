"""deltawave behind other libraries' interfaces: Hugging Face models, and the functions of FLA, vLLM and SGLang."""
