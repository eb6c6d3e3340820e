from store.framework import tasks


@tasks.task
def hidden():
    return "found by its route"
