"""How much of its time a rank waits for the others. The slow rank of a synchronous job is the one that waits least."""

import random
import time

from trainmon.client.sender import Sender
from trainmon.client.stack_location import waits_for_peers
from trainmon.client.warn import never_raise

LOOKS_A_SECOND = 20


@never_raise
def look_until_closed(sender: Sender) -> None:
    """Looking needs no hook in the job, and neither a collective nor a wait for the device."""
    chance, looks, waiting = random.Random(), 0, 0  # The job's own generator is left alone.
    while not sender.closed:
        # An even beat could keep time with the steps.
        time.sleep(chance.uniform(0.5, 1.5) / LOOKS_A_SECOND)
        if sender.training_thread and not sender.details.get("phase"):
            found = waits_for_peers(sender.training_thread)
            looks, waiting = looks + (found is not None), waiting + bool(found)
            sender.details["looks"] = looks, waiting
