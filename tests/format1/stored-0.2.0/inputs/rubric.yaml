eval_prompt: Is {answer} GLAD or SAD?
