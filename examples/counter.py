from bulkheads import Actor, Child, Supervisor, handler, start


class Counter(Actor):
    def __init__(self, start: int = 0) -> None:  # runs in the actor's process, at every (re)start
        self.total = start

    @handler  # def or async def; the annotations are the schema
    def add(self, amount: int) -> int:
        self.total += amount
        return self.total


if __name__ == "__main__":
    tree = Supervisor("app", [Child("counter", Counter, args={"start": 1})])
    with start(tree) as node:
        counter = node.ref("counter")
        counter.send("add", 1)  # by name: the caller needs none of the actor's code
        print(counter.call(Counter.add, 2))  # by method: type-checked, reply validated; prints 4
