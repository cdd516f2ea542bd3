"""The optimizer's state in each ZeRO stage and release."""
