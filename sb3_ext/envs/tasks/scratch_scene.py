"""ScratchAssist's MuJoCo model. The person faces +x, and the arm that itches is the right one, towards -y."""

TIME_STEP = 0.01
N_JOINTS = 5
"""The number of joints of the person's arm, and of each robot."""

# For each limb: its length, its radius, and the arc around it where spots lie, as its middle and its half width in radians.
# The upper arm's inner side faces the body. The forearm can turn.
LIMBS = {"upper_arm": (0.29, 0.045, -0.6, 1.4), "forearm": (0.26, 0.036, -0.3, 2.1)}

# Each robot's base, and the direction in which it faces, in degrees.
_BASES = ((0.85, -0.72, 145), (0.0, -1.12, 85))
_SPOT_COLOURS = ("0.9 0.1 0.1 0.8", "0.1 0.3 0.9 0.8")

# A geom's group says whose it is: 1 is the person and 2 a robot. Furniture, in group 0, touches nothing.
# The person's forearm also collides with the rest of the body, which the upper arm overlaps at the shoulder.
_SCENE = """
<mujoco model="ScratchAssist">
  <option timestep="{time_step}" integrator="implicitfast" iterations="20" tolerance="1e-6"/>
  <visual>
    <headlight ambient="0.45 0.45 0.45" diffuse="0.35 0.35 0.35"/>
    <quality shadowsize="2048"/>
  </visual>
  <default>
    <geom contype="0" conaffinity="0" solref="0.04 1" friction="0.3"/>
    <default class="person">
      <geom type="capsule" group="1" contype="1" conaffinity="4" rgba="0.25 0.5 0.55 1"/>
      <default class="arm">
        <geom contype="2" conaffinity="5" rgba="0.85 0.66 0.52 1"/>
        <joint damping="1" armature="0.02" actuatorgravcomp="true" actuatorfrcrange="-1 1"/>
        <position kp="40" kv="3"/>
      </default>
    </default>
    <default class="robot">
      <geom type="capsule" group="2" contype="4" conaffinity="7" density="500" rgba="0.88 0.88 0.9 1"/>
      <joint axis="0 1 0" damping="1" armature="0.05"/>
      <position kp="80" kv="7"/>
    </default>
  </default>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.96 0.97 1" rgb2="0.8 0.84 0.9" width="32" height="192"/>
  </asset>
  <worldbody>
    <light pos="1.5 -1 3" dir="-0.4 0.2 -1" diffuse="0.45 0.45 0.45"/>
    <camera name="front" pos="1.85 0.15 1.6" xyaxes="-0.33 0.94 0 -0.38 -0.13 0.92" fovy="42"/>
    <geom type="plane" size="0 0 0.1" rgba="1 1 0.98 1"/>
    <geom type="box" pos="0.08 0 0.22" size="0.22 0.21 0.22" rgba="0.45 0.33 0.24 1"/>
    <geom type="box" pos="-0.16 0 0.5" size="0.02 0.21 0.5" rgba="0.45 0.33 0.24 1"/>
    <body name="person" childclass="person">
      <geom fromto="0 0 0.58 0 0 0.9" size="0.135"/>
      <geom fromto="0 -0.17 1 0 0.17 1" size="0.055"/>
      <geom fromto="0 0 1.03 0.01 0 1.12" size="0.04" rgba="0.85 0.66 0.52 1"/>
      <geom type="sphere" pos="0.02 0 1.19" size="0.1" rgba="0.85 0.66 0.52 1"/>
      <geom fromto="0.02 0.22 1 0.06 0.24 0.72" size="0.045"/>
      <geom fromto="0.06 0.24 0.72 0.3 0.13 0.62" size="0.036" rgba="0.85 0.66 0.52 1"/>
      <geom fromto="0.02 0.09 0.51 0.4 0.11 0.51" size="0.07" rgba="0.2 0.23 0.33 1"/>
      <geom fromto="0.02 -0.09 0.51 0.4 -0.11 0.51" size="0.07" rgba="0.2 0.23 0.33 1"/>
      <geom fromto="0.42 0.11 0.49 0.44 0.11 0.05" size="0.052" rgba="0.2 0.23 0.33 1"/>
      <geom fromto="0.42 -0.11 0.49 0.44 -0.11 0.05" size="0.052" rgba="0.2 0.23 0.33 1"/>
    </body>
    <body name="upper_arm" pos="0 -0.22 1" childclass="arm" gravcomp="1">
      <joint name="shoulder_raise" axis="0 -1 0" range="-10 100"/>
      <joint name="shoulder_spread" axis="-1 0 0" range="5 80"/>
      <joint name="shoulder_twist" axis="0 0 1" range="-60 30"/>
      <geom name="upper_arm" fromto="0 0 0 0 0 -{upper_arm[0]}" size="{upper_arm[1]}" mass="2" conaffinity="4"/>
      <body name="forearm" pos="0 0 -{upper_arm[0]}" gravcomp="1">
        <joint name="elbow" axis="0 -1 0" range="5 120"/>
        <joint name="forearm_twist" axis="0 0 1" range="-80 80"/>
        <geom name="forearm" fromto="0 0 0 0 0 -{forearm[0]}" size="{forearm[1]}" mass="1.1"/>
        <geom fromto="0 0 -0.3 0 0 -0.35" size="0.034" mass="0.4"/>
        <site name="wrist" pos="0 0 -{forearm[0]}" rgba="0 0 0 0"/>
      </body>
    </body>
    {robots}
  </worldbody>
  <actuator>
    <position class="arm" joint="shoulder_raise"/>
    <position class="arm" joint="shoulder_spread"/>
    <position class="arm" joint="shoulder_twist"/>
    <position class="arm" joint="elbow"/>
    <position class="arm" joint="forearm_twist"/>
    {servos}
  </actuator>
</mujoco>
"""

_ROBOT = """
<site name="spot{n}" size="0.022" rgba="{colour}"/>
<body pos="{x} {y} 0.8" euler="0 0 {heading}" childclass="robot">
  <geom type="cylinder" pos="0 0 -0.43" size="0.07 0.37" rgba="0.35 0.37 0.4 1" contype="0" conaffinity="0" group="0"/>
  <body gravcomp="1">
    <joint name="base{n}" axis="0 0 1" range="-70 70"/>
    <joint name="shoulder{n}" range="-110 30"/>
    <geom fromto="0 0 0 0.42 0 0" size="0.04"/>
    <body pos="0.42 0 0" gravcomp="1">
      <joint name="elbow{n}" range="0 150"/>
      <geom type="sphere" size="0.047" rgba="0.95 0.55 0.15 1" contype="0" conaffinity="0" mass="0.1"/>
      <geom fromto="0 0 0 0.4 0 0" size="0.03"/>
      <body pos="0.4 0 0" gravcomp="1">
        <joint name="wrist_pitch{n}" range="-100 100"/>
        <joint name="wrist_yaw{n}" axis="0 0 1" range="-80 80"/>
        <geom type="sphere" size="0.036" rgba="0.95 0.55 0.15 1" contype="0" conaffinity="0" mass="0.1"/>
        <geom fromto="0 0 0 0.18 0 0" size="0.008" rgba="0.3 0.3 0.3 1"/>
        <geom name="tool{n}" type="sphere" pos="0.2 0 0" size="0.02" rgba="0.2 0.7 0.3 1"/>
      </body>
    </body>
  </body>
</body>
"""

_ROBOT_JOINTS = ("base", "shoulder", "elbow", "wrist_pitch", "wrist_yaw")


def scene_xml(n_robots: int) -> str:
    """The model. The person's joints and actuators come first, then each robot's."""
    robots = "".join(
        _ROBOT.format(n=n, x=x, y=y, heading=heading, colour=_SPOT_COLOURS[n])
        for n, (x, y, heading) in enumerate(_BASES[:n_robots])
    )
    servos = "".join(f'<position class="robot" joint="{joint}{n}"/>' for n in range(n_robots) for joint in _ROBOT_JOINTS)
    return _SCENE.format(time_step=TIME_STEP, robots=robots, servos=servos, **LIMBS)
