"""Online learners, which process each chunk of a stream once. `Trainer` drives them."""
