"""Between messages and tokens, as the chat template of a model has it.

`Chat` is a tokenizer with its template, and its `Dialect` is the shape of message that the template
takes. `AnswerLayout` knows where the template puts an answer's thoughts and content. `ChatFormat`
joins them with a form for tool calls, and is what a dialogue uses.
"""
