"""Training the shipped grader: in rounds on pooled public sets, with an optional teacher."""
