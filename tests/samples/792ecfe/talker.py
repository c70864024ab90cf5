def questions():
    return [{"prompt": f"Say {number}"} for number in range(60)]


def length(answer, problem):
    return len(answer) / 100
