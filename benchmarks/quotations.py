"""Requests whose answers quote their prompts."""

_CODE = '''def load_orders(path, minimum):
    """Reads the orders of at least a minimum value from a file."""
    orders = []
    with open(path, encoding="utf-8") as file:
        for line in file:
            name, quantity, price = line.strip().split(",")
            value = int(quantity) * float(price)
            if value >= minimum:
                orders.append({"name": name, "value": value})
    orders.sort(key=lambda order: order["value"], reverse=True)
    return orders'''

_CLASS = """class Account:
    def __init__(self, owner, balance=0):
        self.owner = owner
        self.balance = balance

    def deposit(self, amount):
        if amount <= 0:
            raise ValueError("the amount must be positive")
        self.balance += amount

    def withdraw(self, amount):
        if amount > self.balance:
            raise ValueError("the balance is too low")
        self.balance -= amount"""

_LETTER = (
    "Thank you for you're letter of last Tuesday. The replacement pump has now arived at our "
    "warehouse in Leeds, and an engineer will bring it to your farm on Friday morning. She will "
    "need about two hours to fit it, and the water must be turned of while she works. If Friday "
    "does not suit you, please telephone the office before noon on Thursday, and we will find "
    "another day."
)

_REPORT = (
    "The harbour board met on 4 March. The chair reported that the eastern breakwater had lost "
    "forty metres of its facing in the January storms, and that repairs would cost about 1.2 "
    "million pounds. The treasurer said that mooring fees had risen by six per cent over the "
    "year, while income from the fish market had fallen for the third year running. The board "
    "agreed to ask the county council for a loan, to postpone the new slipway until next spring, "
    "and to close the eastern footpath until the repairs are finished."
)

_STOCK = """- Walnut desk with two drawers, 340 euros, in stock at the Ghent branch
- Steel filing cabinet with a lock, 125 euros, sold out until October
- Oak bookcase with five shelves, 210 euros, in stock at the Bruges branch
- Leather reading chair in dark green, 480 euros, in stock at the Ghent branch
- Brass floor lamp with a linen shade, 95 euros, sold out until December
- Wool rug of two by three metres, 260 euros, in stock at the Antwerp branch"""

EDITS = (
    f"Rename the function to read_orders, and return the whole code.\n\n```python\n{_CODE}\n```",
    f"Correct the spelling in this text, and return the whole text.\n\n{_LETTER}",
    f"Rename the class to Wallet, and return the whole code.\n\n```python\n{_CLASS}\n```",
)
EXTRACTIONS = (
    f"{_REPORT}\n\nQuote, word for word, what the chair reported and what the treasurer said.",
    f"{_STOCK}\n\nCopy the lines of this list that say 'in stock'.",
    f"{_REPORT}\n\nExtract the sentences of this text as a numbered list, without changing them.",
)
