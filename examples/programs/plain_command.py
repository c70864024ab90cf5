"""An agent as a command that uses no SDK. It drafts an answer, and then has it shortened.

It reads a problem as JSON from standard input, and prints its answer.
"""

import json
import os
import sys
import urllib.request


def ask(messages):
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        data=json.dumps({"model": os.environ["OPENAI_MODEL"], "messages": messages}).encode(),
        headers={
            "Authorization": "Bearer " + os.environ["OPENAI_API_KEY"],
            "Content-Type": "application/json",
        },
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]


problem = json.load(sys.stdin)
messages = [{"role": "user", "content": problem["question"]}]
messages.append(ask(messages))
messages.append({"role": "user", "content": "Now give only the number."})
print(ask(messages)["content"])
