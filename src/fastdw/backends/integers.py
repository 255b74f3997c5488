"""Integer arithmetic that the backends' planners share."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
