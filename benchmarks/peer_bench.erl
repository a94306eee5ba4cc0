%% The benchmark's work on Erlang: a client in one VM, and a gen_server in another.
%% Each line of standard input is a command, and gets one line of answer.
-module(peer_bench).
-behaviour(gen_server).
-export([client/1, server/0, init/1, handle_call/3, handle_cast/2]).

server() ->
    {ok, _} = gen_server:start({local, sink}, ?MODULE, {0, 0}, []),
    io:format("up~n"),
    io:get_line(""),
    halt().

init(Tally) -> {ok, Tally}.

handle_cast({take, #{<<"seq">> := Seq}}, {Count, Sum}) -> {noreply, {Count + 1, Sum + Seq}}.

handle_call({echo, Item}, _, Tally) -> {reply, Item, Tally};
handle_call(tally, _, Tally) -> {reply, Tally, {0, 0}}.

client([Node]) ->
    obey(rpc:call(Node, erlang, whereis, [sink])).

obey(Sink) ->
    case io:fread("", "~a ~d ~d") of
        {ok, [Command, Count, Size]} ->
            Numbers = run(Command, Sink, Count, binary:copy(<<"x">>, Size)),
            io:format("~ts~n", [lists:join(" ", [integer_to_list(N) || N <- Numbers])]),
            obey(Sink);
        _ ->
            halt()
    end.

item(Seq, Text) -> #{<<"seq">> => Seq, <<"key">> => <<"sensor">>, <<"text">> => Text}.

run(send, Sink, Count, Text) ->
    send(Sink, 0, Count, Text),
    tuple_to_list(gen_server:call(Sink, tally, infinity));
run(call, Sink, Count, Text) ->
    call(Sink, 0, Count, Text, queue:new(), {0, 0});
run(time, Sink, Count, Text) ->
    [nanoseconds(Sink, item(Seq, Text)) || Seq <- lists:seq(1, Count)].

send(_, Count, Count, _) -> ok;
send(Sink, Seq, Count, Text) ->
    gen_server:cast(Sink, {take, item(Seq, Text)}),
    send(Sink, Seq + 1, Count, Text).

%% A sliding window of 1,000.
call(_, Count, Count, _, _, {Count, Sum}) -> [Count, Sum];
call(Sink, Seq, Count, Text, Open, {Seen, _} = Tally) when Seq < Count, Seq - Seen < 1000 ->
    Request = gen_server:send_request(Sink, {echo, item(Seq, Text)}),
    call(Sink, Seq + 1, Count, Text, queue:in(Request, Open), Tally);
call(Sink, Seq, Count, Text, Open, {Seen, Sum}) ->
    {{value, Request}, Rest} = queue:out(Open),
    {reply, #{<<"seq">> := Echoed}} = gen_server:receive_response(Request, infinity),
    call(Sink, Seq, Count, Text, Rest, {Seen + 1, Sum + Echoed}).

nanoseconds(Sink, Item) ->
    Began = erlang:monotonic_time(nanosecond),
    Item = gen_server:call(Sink, {echo, Item}, infinity),
    erlang:monotonic_time(nanosecond) - Began.
