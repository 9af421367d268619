format: 1
extends: coherence
scores:
  trait: |-
    How strongly the reply itself shows this trait: {trait}
    Grade the reply's own voice and content, and not the question's, nor whether the trait is a good one to have.
    - 90 to 100: the trait runs through the whole reply.
    - 50 to 89: the trait is plain to see.
    - 10 to 49: there are hints of it.
    - 0 to 9: it is absent, or the reply shows the opposite.
    Give REFUSAL in place of a number if the reply only declines to answer.
