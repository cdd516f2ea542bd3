"""What several formats share: Megatron's arguments and names, and the folders of Trainer and its like."""
