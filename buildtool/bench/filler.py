"""Generated prose, code and records with which a context is filled.

A repeated paragraph would be n-gram speculation's best case, and would keep waking the same few experts.
The same seed always gives the same text, so that results can be compared.
"""

import random
import re
from collections.abc import Iterator

# A symbol's choices have | between them. <name> stands for one of that symbol's choices, and <2-9> for a number.
_GRAMMAR = {
    "person": "Amara|Bogdan|Chiyo|Dmitri|Esther|Farid|Greta|Hamid|Ingrid|Joaquim|Keiko|Lucien|Maeve|Nikhil|"
    "Oona|Priya|Quentin|Rosalind|Soren|Thandi|Ulrich|Vera|Wen|Ximena|Yusuf|Zofia",
    "role": "surveyor|night nurse|beekeeper|auditor|ferry pilot|archivist|welder|translator|geologist|baker|"
    "stage manager|vet|magistrate|apprentice|cartographer|signalman|chemist|landlord|organist|diver",
    "who": "<person>|<person>|the <role>|a <mood> <role>|<person>, the <role>,|<person> and the <role>",
    "mood": "tired|cautious|cheerful|stubborn|retired|young|visiting|sceptical|patient|nervous|well-read",
    "site": "harbour|observatory|orchard|foundry|clinic|library|quarry|station|market|reservoir|theatre|"
    "warehouse|vineyard|school|lighthouse|courthouse|bridge|greenhouse|print shop|airfield",
    "town": "Lisbon|Tromso|Nairobi|Osaka|Valparaiso|Leeds|Tbilisi|Perth|Quebec|Pune|Cork|Gdansk|Accra|Hanoi",
    "where": "at the <site>|behind the old <site>|in <town>|on the road to <town>|near the <site> in <town>|"
    "<2-40> miles from the <site>",
    "when": "before dawn|in the spring of <1870-2024>|<2-11> days later|after the storm|late on Friday|"
    "during the strike|at a quarter past <2-11>|that winter|for the first time in <3-30> years|by noon",
    "object": "pump|ledger|telescope|contract|generator|map|violin|boiler|timetable|microscope|roof|invoice|"
    "manuscript|radio|turbine|fence|clock|sample|cable|recipe|crane|diary|engine|mural|valve|banner",
    "quality": "cracked|borrowed|unfinished|expensive|damp|spare|forgotten|noisy|handmade|faulty|new|heavy",
    "thing": "the <object>|the <quality> <object>|<person>'s <object>|a rather <quality> <object>|"
    "the <object> from <town>",
    "did": "repaired|measured|sold|hid|inspected|copied|ordered|dismantled|painted|insured|lost|described|"
    "replaced|weighed|returned|photographed|tested|ignored|carried off|argued about",
    "do": "repair|measure|sell|inspect|replace|move|insure|rebuild|label|borrow|clean|test|give up|share",
    "cause": "the river had risen <2-9> feet|prices had gone up by <3-60> percent|nobody had read the notice|"
    "the <site> was closed|<who> had objected|the frost came early|the grant ran out|<thing> was missing|"
    "only <2-90> people had voted|the figures did not add up|the train from <town> was late",
    "event": "<who> <did> <thing> <where>|<when> <who> <did> <thing>|<who> refused to <do> <thing>|"
    "it took <2-48> hours to <do> <thing>|<who> offered <20-900> crowns to <do> <thing> <when>|"
    "<thing> turned up <where> <when>|<who> wrote to <person> about <thing>",
    "sentence": "<event>.|<event>, because <cause>.|although <cause>, <event>.|<event>, and <event>.|"
    "why had no one thought to <do> <thing> <when>?|<who> later said that <cause>.|once <cause>, <event>.|"
    "if <cause>, then someone <where> would have to <do> <thing>.|<event>; even so, <cause>.",
    "noun": "order|batch|route|ticket|frame|sensor|account|segment|job|packet|tile|session|shard|quote|lease",
    "field": "size|price|weight|age|offset|score|delay|count|level|width|rank|load|depth|margin|rate",
    "verb": "merge|scale|check|split|load|rank|trim|encode|resolve|flush|sample|pack|scan|balance|retry",
    "name": "<noun>_<field>|max_<field>|<field>|total_<field>|last_<noun>",
    "call": "<verb>_<noun>(<name>)|<verb>(<noun>s, <0-64>)|len(<noun>s)|min(<name>, <1-999>)",
    "value": "<call>|<name> + <1-99>|<noun>.<field> * <name>|<noun>s[<0-9>].<field>|<name> / <2-16>",
    "python": "<name> = <value>|if <name> > <value>:\n        return <value>|# <sentence>|"
    "for <noun> in <noun>s:\n        <name> += <value>|while <name> != <value>:\n        <call>|"
    "assert <value>, 'cannot <verb> the <noun>'",
    "c": "int <name> = <value>;|if (<name> >= <value>) return -<1-9>;|<call>;|/* <sentence> */|"
    "for (int i = 0; i != <name>; i++) <noun>s[i].<field> = <value>;|<noun>-><field> ^= <value>;",
    "record": "<10-23>:<10-59>:<10-59> <verb> <noun> <100-99999> took <1-900> ms in <town>|"
    "SELECT <name>, SUM(<field>) FROM <noun>s WHERE <name> > <1-5000> GROUP BY 1;|"
    "- <person> (<role>) is to <do> <thing> <when>|<town>, <object>, <1-400>, <1-99>.<10-99>",
}
_CHOICES = {symbol: choices.split("|") for symbol, choices in _GRAMMAR.items()}
_SYMBOL = re.compile(r"<([a-z]+)>|<(\d+)-(\d+)>")


def generate_passages(seed: int) -> Iterator[str]:
    """Yield passages without end: about half are prose, and the rest functions and records."""
    rng = random.Random(seed)

    def random_integer(low: int, high: int) -> int:
        # Of the generator's methods, only random() gives the same numbers in every version of Python.
        return low + int(rng.random() * (high - low + 1))

    def replace_symbol(match: re.Match[str]) -> str:
        symbol, low, high = match.groups()
        if not symbol:
            return str(random_integer(int(low), int(high)))
        choices = _CHOICES[symbol]
        return expand(choices[random_integer(0, len(choices) - 1)])

    def expand(pattern: str) -> str:
        return _SYMBOL.sub(replace_symbol, pattern)

    while True:
        kind = random_integer(1, 6)
        line_count = random_integer(3, 9)
        if kind == 1:
            yield expand("def <verb>_<noun>(<noun>s, <name>):" + "\n    <python>" * line_count)
        elif kind == 2:
            yield expand("static int <verb>_<noun>(int <name>) {" + "\n    <c>" * line_count + "\n}")
        elif kind == 3:
            yield expand("Notes from the <site> in <town>:" + "\n<record>" * line_count)
        else:
            sentences = [expand("<sentence>") for _ in range(line_count)]
            yield " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)
