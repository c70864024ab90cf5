"""An agent on the OpenAI Agents SDK. It answers questions on a warehouse with tools.

The SDK finds the endpoint, the key and the model in the environment, so `llm` is not needed.
"""

from agents import Agent, MaxTurnsExceeded, Runner, function_tool

from rllib_lite.envs.text.lookup import price, shelf, stock

clerk = Agent(
    name="Clerk",
    instructions="You work in a warehouse.",
    tools=[function_tool(function) for function in (price, stock, shelf)],
)


async def solve(problem, llm):
    try:
        result = await Runner.run(clerk, problem["prompt"], max_turns=2)
    except MaxTurnsExceeded:
        return "I do not know."
    return result.final_output.strip()
