"""gRPC's own complaint about a caller that has died. The race behind it is too rare to stage."""

import logging

from grpc._cython import cygrpc


def complain(method, error):
    cygrpc._LOGGER.error("%s raised in core by servicer method [%s]", type(error).__name__, method, exc_info=error)


def test_only_a_status_that_one_of_our_calls_could_not_send_is_left_out(swarm, caplog):
    swarm.server()
    ours, unsent = "/averager.v1.TrainerService/Contribute", cygrpc.ExecuteBatchError('Failed "execute_batch"')

    complain(ours, unsent)
    complain("/another.Service/Call", unsent)
    complain(ours, ValueError())

    assert [record.args for record in caplog.records if record.levelno == logging.ERROR] == [
        ("ExecuteBatchError", "/another.Service/Call"),
        ("ValueError", ours),
    ]
    caplog.clear()
