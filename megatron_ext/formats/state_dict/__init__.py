"""A plain state_dict, in safetensors or torch files."""
