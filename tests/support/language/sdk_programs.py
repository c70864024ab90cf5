"""Agent programs that use the features of OpenAI's own SDKs which the examples leave out."""

import asyncio

import openai
from agent_programs import TOOL, user
from agents import Agent, Runner, function_tool


async def streams_and_gathers(problem, llm):
    client = openai.AsyncOpenAI()
    messages = [user("Go")]
    strict = TOOL | {"function": TOOL["function"] | {"strict": True}}
    async with client.chat.completions.stream(
        model=llm.model, messages=messages, tools=[strict], stream_options={"include_usage": True}
    ) as stream:
        completion = await stream.get_final_completion()
    message = completion.choices[0].message
    (call,) = message.tool_calls
    messages += [message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "A"}]
    calls = [
        client.chat.completions.create(
            model="any", messages=[*messages, user(text)], tools=[strict]
        )
        for text in ("Why?", "How?")
    ]
    answers = [each.choices[0].message.content for each in await asyncio.gather(*calls)]
    models = [model.id async for model in client.models.list()]
    return [call.function.parsed_arguments, completion.usage.completion_tokens, answers, models]


def times_out_once(problem, llm):
    client = openai.OpenAI(timeout=1, max_retries=5)
    return client.responses.create(model=llm.model, input="Slowly").output_text


def catches_errors(problem, llm):
    codes = []
    for key, text in ((llm.api_key, "x" * 9999), ("sk-other", "Hello")):
        try:
            openai.OpenAI(api_key=key).chat.completions.create(model="any", messages=[user(text)])
        except (openai.BadRequestError, openai.AuthenticationError) as error:
            codes.append(error.code)
    return codes


@function_tool
def f(x: str) -> str:
    """F."""
    return x.upper()


async def streams_an_agent(problem, llm):
    await Runner.run(Agent(name="B", model="gpt-5"), "Go")
    result = Runner.run_streamed(Agent(name="A", model=llm.model, tools=[f]), "Go")
    deltas = [
        event.data.delta
        async for event in result.stream_events()
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta"
    ]
    return ["".join(deltas), result.final_output]
