"""Finds out which parameter lies where in an optimizer's buffers, which are saved without names.

all_ranks.py is the way in. It hands each rank to stage3.py, flat.py or per_parameter.py, by its optimizer's form.
"""
