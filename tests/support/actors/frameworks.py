"""One agent in each framework, as its own manual would write it. Tools note their calls in $TOOL_NOTES."""

import asyncio
import json
import os
import time
from pathlib import Path

from bulkheads import Actor, handler
from bulkheads.agents import async_http_client, durable, http_client
from support import note, notes

CLAUDE, GPT = "claude-sonnet-5-5", "gpt-4.1"


def noted(text):
    note(Path(os.environ["TOOL_NOTES"]), text)
    return notes(Path(os.environ["TOOL_NOTES"])).count(text)


@durable
def look_up(order: str) -> str:
    """Find an order."""
    times = noted(f"look_up {order}")
    if order == "missing":
        raise LookupError(f"no such order, at try {times}")
    return f"{order} was charged twice"


@durable
async def check_stock(item: str) -> str:
    """Count an item, slowly."""
    times = noted(f"check_stock {item}")
    if item == "fatal" and times == 1:
        await asyncio.sleep(60)
    await asyncio.to_thread(time.sleep, 0.05)
    return f"3 of {item}"


@durable(repeat=False, approval=True)
def refund(order: str, cents: int = 100) -> str:
    """Pay money back."""
    noted(f"refund {order} {cents}")
    return "refunded"


def stock(item: str) -> str:
    """Count an item."""
    return asyncio.run(check_stock(item))


stock.__name__ = "check_stock"
TOOLS = [look_up, check_stock, refund]


async def bare_anthropic(task, api, streams):
    import anthropic

    client, messages = (
        anthropic.AsyncAnthropic(http_client=async_http_client()),
        [{"role": "user", "content": task}],
    )
    tools = [{"name": tool.__name__, "input_schema": {"type": "object"}} for tool in TOOLS]
    while True:
        request = {"model": CLAUDE, "max_tokens": 1000, "messages": messages, "tools": tools}
        if streams:
            async with client.messages.stream(**request) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await client.messages.create(**request)
        if not (calls := [block for block in reply.content if block.type == "tool_use"]):
            return reply.content[-1].text
        results = await asyncio.gather(*(use(call.name, call.input) for call in calls))
        answers = [
            {"type": "tool_result", "tool_use_id": call.id, "content": result}
            for call, result in zip(calls, results, strict=True)
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": answers}]


async def use(name, arguments):
    tool = globals()[name]
    try:
        return await (tool(**arguments) if name == "check_stock" else asyncio.to_thread(tool, **arguments))
    except Exception as error:
        return repr(error)


def bare_openai(task, api, streams):
    import openai

    client, messages = openai.OpenAI(http_client=http_client()), [{"role": "user", "content": task}]
    tools = [{"type": "function", "function": {"name": tool.__name__, "parameters": {}}} for tool in TOOLS]
    while True:
        if streams:
            with client.chat.completions.stream(
                model=GPT, messages=messages, extra_body={"tools": tools}
            ) as stream:
                assert all(event.chunk.choices for event in stream if event.type == "chunk")
                reply = stream.get_final_completion().choices[0].message
        else:
            reply = (
                client.chat.completions.create(model=GPT, messages=messages, tools=tools).choices[0].message
            )
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            tool = {"look_up": look_up, "check_stock": stock, "refund": refund}[call.function.name]
            try:
                result = tool(**json.loads(call.function.arguments))
            except Exception as error:
                result = repr(error)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def graph(api, tools):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    clients = {"http_client": http_client(), "http_async_client": async_http_client()}
    if api == "messages":
        model = ChatAnthropic(model=CLAUDE, max_tokens=1000, **clients).bind_tools(tools)
    else:
        model = ChatOpenAI(model=GPT, use_responses_api=api == "responses", **clients).bind_tools(tools)
    built = StateGraph(MessagesState)
    built.add_node("model", (lambda state: state["messages"]) | model | (lambda reply: {"messages": [reply]}))
    built.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    built.add_edge(START, "model")
    built.add_conditional_edges("model", tools_condition)
    built.add_edge("tools", "model")
    return built.compile()


async def langgraph(task, api, streams):
    state = {"messages": [("user", task)]}
    if not streams:
        return (await graph(api, TOOLS).ainvoke(state))["messages"][-1].text
    parts = [part async for part in graph(api, TOOLS).astream(state, stream_mode=["messages", "values"])]
    return parts[-1][1]["messages"][-1].text


def langgraph_sync(task, api, streams):
    agent, state = graph(api, [look_up, stock, refund]), {"messages": [("user", task)]}
    parts = list(agent.stream(state, stream_mode=["messages", "values"] if streams else ["values"]))
    return parts[-1][1]["messages"][-1].text


def pydantic_model(api):
    if api == "messages":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(CLAUDE, provider=AnthropicProvider(http_client=async_http_client()))
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    cls = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    return cls(GPT, provider=OpenAIProvider(http_client=async_http_client()))


async def run_pydantic(agent, task, streams):
    if not streams:
        return (await agent.run(task)).output
    async with agent.run_stream(task) as result:
        return await result.get_output()


async def pydantic_ai(task, api, streams):
    from pydantic_ai import Agent

    return await run_pydantic(Agent(pydantic_model(api), tools=TOOLS), task, streams)


async def pydantic_hooks(task, api, streams):
    """Only the tool that needs an approval is decorated, and the prompt has a clock."""
    from pydantic_ai import Agent

    from bulkheads.agents.pydantic_ai import BulkheadsDurability

    tools = [look_up.__wrapped__, check_stock.__wrapped__, refund]
    agent = Agent(pydantic_model(api), name="desk", tools=tools, capabilities=[BulkheadsDurability()])
    if api != "messages":  # there, thinking is bound to the prompt
        agent.instructions(lambda: f"It is {time.time()}.")
    return await run_pydantic(agent, task, streams)


async def agents_sdk(task, api, streams):
    import openai

    import agents

    client = openai.AsyncOpenAI(http_client=async_http_client())
    cls = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    agent = agents.Agent("desk", model=cls(GPT, client), tools=list(map(agents.function_tool, TOOLS)))
    config = agents.RunConfig(tracing_disabled=True)
    if not streams:
        return (await agents.Runner.run(agent, task, run_config=config)).final_output
    result = agents.Runner.run_streamed(agent, task, run_config=config)
    async for _ in result.stream_events():
        pass
    return result.final_output


class Desk(Actor):
    def __init__(self, framework, api="chat", streams=False):
        self.agent = lambda task: globals()[framework](task, api, streams)

    @handler
    def run(self, task: str) -> str:
        return self.agent(task)

    @handler
    async def arun(self, task: str) -> str:
        return await self.agent(task)

    @handler
    def with_clock(self, task: str) -> str:
        return self.agent(f"{task} It is {time.time()}.")
