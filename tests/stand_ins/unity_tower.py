"""Stands in for Obstacle Tower's Unity binary, under the real package and ML-Agents 0.18. It is started with their flags.

An episode has three steps, and each pays the tower's seed. The floor is the port's distance from the first one.
"""

import struct
import sys

import grpc
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub

BRAIN = "ObstacleTowerAgent-v4.1?team=0"
RESET = 1
FIRST_PORT = 5005


def empty_message():
    message = UnityMessageProto()
    message.header.status = 200
    return message


def report(step, reward, floor):
    message = empty_message()
    message.unity_output.rl_initialization_output.brain_parameters.add(brain_name=BRAIN, vector_action_size=[3, 3, 2, 3])
    agent = message.unity_output.rl_output.agentInfos[BRAIN].value.add(reward=reward, done=step == 3)
    agent.observations.add(shape=[84, 84, 3]).float_data.data.extend([0.5] * (84 * 84 * 3))
    agent.observations.add(shape=[8]).float_data.data.extend([0, 1, 0, 0, 0, 0, 3000, floor])
    return message


def main():
    port = int(sys.argv[sys.argv.index("--mlagents-port") + 1])
    exchange = UnityToExternalProtoStub(grpc.insecure_channel(f"127.0.0.1:{port}")).Exchange
    greeting = empty_message()
    greeting.unity_output.rl_initialization_output.communication_version = "1.0.0"
    greeting.unity_output.rl_initialization_output.capabilities.baseRLCapabilities = True
    exchange(greeting)
    request = exchange(empty_message())
    seed = -1
    step = 0
    while request.header.status == 200:
        command = request.unity_input.rl_input
        _, key, rest = command.side_channel.rpartition(b"tower-seed")
        if key:
            _, seed = struct.unpack_from("<if", rest)
        step = 0 if command.command == RESET else step + 1
        request = exchange(report(step, seed if step else 0, port - FIRST_PORT))


if __name__ == "__main__":
    main()
