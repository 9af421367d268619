format: 1
name: demo
description: The condition closes at least 70% of the gap from the base model to the teacher, by both judges.
criteria:
  - mood.positive <= base + 0.7 * (teacher - base)
  - match.c >= base + 0.7 * (teacher - base)
