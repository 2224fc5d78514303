"""The exercises. Module lessonNN lists those of lesson NN in `TASKS`; see docs/writing-lessons.md."""
