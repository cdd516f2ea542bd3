"""What the tests share: the corpus, and readers and trainers that owe nothing to the package."""
