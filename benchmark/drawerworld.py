"""DrawerWorld: Meta-World's Sawyer opens or closes a drawer, seen from above a table whose texture varies.

Agents train on Grid and are tested on Black, Blanket, Fabric, Metal, Marble and Wood. The camera, the
reward and success follow the authors' code; docs/drawerworld.md lists where today's Meta-World differs.

Wang, Lian and Yu, "Unsupervised Visual Attention and Invariance for Reinforcement Learning" (VAI), CVPR 2021.

    env = gym.make("benchmark.drawerworld:DrawerOpen-Grid-v0")
"""

import os
import sys

if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads this when it is first imported

from pathlib import Path
from typing import Any, NamedTuple

import cv2
import gymnasium as gym
import metaworld
import mujoco
import numpy as np
from dm_control.mujoco import MovableCamera, Physics, wrapper
from metaworld.envs import SawyerDrawerOpenEnvV3

Colour = tuple[float, float, float]


class Task(NamedTuple):
    """How far the drawer is pulled out at the start and at the goal, and how near counts as success, in metres."""

    start: float
    goal: float
    tolerance: float


TASKS = {"Open": Task(start=0.0, goal=0.15, tolerance=0.08), "Close": Task(start=0.16, goal=0.0, tolerance=0.06)}
CHECKERS = {"Grid": ((0.1, 0.2, 0.3), (0.2, 0.3, 0.4)), "Black": ((0.0, 0.0, 0.0), (0.0, 0.0, 0.0))}
STAND_INS = {
    "Blanket": "navy_blue.png",
    "Fabric": "plaster1.png",
    "Metal": "metal.png",
    "Marble": "marble.png",
    "Wood": "wood.png",
}
SHIPPED_TEXTURES = Path(metaworld.__file__).parent / "assets" / "textures"
IMAGE_SIZE = 100
TEXTURE_SIZE = 512
ACTION_REPEAT = 2
HORIZON = 200  # control steps


def find_texture(texture: str, folder: Path) -> Path:
    """The one image in the user's folder that is named after the texture."""
    names = [texture.lower() + suffix for suffix in (".png", ".jpg", ".jpeg")]
    found = sorted(path for path in folder.iterdir() if path.name.lower() in names)
    if len(found) != 1:
        raise ValueError(
            f"DRAWERWORLD_TEXTURES: {folder} must hold exactly one of {', '.join(names)}; "
            f"it holds {', '.join(path.name for path in found) or 'none'}."
        )
    return found[0]


def read_texture(path: Path) -> np.ndarray:
    """An image of any size and mode as a square of RGB bytes."""
    encoded = np.frombuffer(path.read_bytes(), np.uint8)
    image = cv2.imdecode(encoded, cv2.IMREAD_COLOR) if encoded.size else None
    if image is None:
        raise ValueError(f"The texture {path} is not a readable image. Replace it with a PNG or JPEG file.")
    return cv2.resize(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), (TEXTURE_SIZE,) * 2, interpolation=cv2.INTER_AREA)


def checker(dark: Colour, light: Colour) -> np.ndarray:
    """Two by two squares inside a thin light edge, as MuJoCo draws its own checker."""
    image = np.full((300, 300, 3), light)
    image[1:150, 1:150] = image[150:-1, 150:-1] = dark
    return (255 * image).astype(np.uint8)


def load_texture(texture: str) -> tuple[np.ndarray, str | None, bool]:
    """The table's image, the file it comes from, and whether that file is a stand-in."""
    if texture in CHECKERS:
        return checker(*CHECKERS[texture]), None, False
    folder = os.environ.get("DRAWERWORLD_TEXTURES")
    if not folder:
        return read_texture(SHIPPED_TEXTURES / STAND_INS[texture]), f"Meta-World's {STAND_INS[texture]}", True
    try:
        path = find_texture(texture, Path(os.path.expanduser(folder)).absolute())
        return read_texture(path), str(path), False
    except OSError as error:
        raise ValueError(
            f"DRAWERWORLD_TEXTURES: cannot read {error.filename} ({error.strerror}). "
            "Set it to a readable folder of textures, or unset it to use stand-ins."
        ) from error


class Sawyer(SawyerDrawerOpenEnvV3):
    """Meta-World's robot and drawer, which both tasks share, with its physics and the looks of VAI's scene."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table
        super().__init__()

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        spec = mujoco.MjSpec.from_file(self.fullpath)
        wood = spec.add_texture(name="drawer", type=mujoco.mjtTexture.mjTEXTURE_CUBE)
        wood.file = str(SHIPPED_TEXTURES / "light_wood_v2.png")
        top = spec.add_texture(name="top", type=mujoco.mjtTexture.mjTEXTURE_2D)
        top.height, top.width, top.nchannel = self.table.shape
        top.data = self.table.tobytes()
        rgb = mujoco.mjtTextureRole.mjTEXROLE_RGB
        spec.add_material(name="drawer", shininess=0.1, specular=0.4).textures[rgb] = "drawer"
        spec.add_material(name="top", texuniform=True).textures[rgb] = "top"

        for geom in spec.geoms:
            if geom.material in ("drawer_beige", "drawer_white"):
                geom.material = "drawer"
            elif geom.material in ("table_wood", "wall_metal", "basic_floor"):
                geom.group = 3  # not drawn, and as solid as before
        spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_PLANE,
            pos=(0, 0.6, 0),
            size=(0.4, 0.4, 0.5),
            rgba=(0.6, 0.6, 0.5, 1),
            material="top",
            contype=0,
            conaffinity=0,
        )

        for light in spec.lights:
            light.active = False
        for position in ((1, 1, 4), (-3, -3, 4)):
            spec.worldbody.add_light(
                pos=position, dir=(0, -0.15, -1), ambient=[0.7] * 3, diffuse=[0.9] * 3, specular=[0.9] * 3, castshadow=0
            )
        model = spec.compile()
        model.vis.headlight.ambient = 0.5
        model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = IMAGE_SIZE
        return model, mujoco.MjData(model)


class DrawerWorld(gym.Env[np.ndarray, np.ndarray]):
    """One task on one texture. An action moves the hand along x, y and z, and closes the gripper."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 40, "action_repeat": ACTION_REPEAT}  # noqa: RUF012

    def __init__(self, task: str, texture: str, render_mode: str | None = None) -> None:
        self.task, self.render_mode = TASKS[task], render_mode
        self.observation_space = gym.spaces.Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        self.action_space = gym.spaces.Box(-1, 1, (4,), np.float32)
        table, data, stand_in = load_texture(texture)
        definition = (
            f"Drawer{task} on a {texture} table: VAI's camera and reward on Meta-World's V3 drawer, {HORIZON} control "
            f"steps at action repeat {ACTION_REPEAT}, success within {self.task.tolerance} m of the goal"
        )
        self.metadata = {**self.metadata, "suite": {"definition": definition, "data": data, "stand_in": stand_in}}
        self.sawyer = Sawyer(table)
        # dm_control remembers which OpenGL context is current, so a renderer that switched contexts
        # without telling it would corrupt the frames of every DeepMind Control task in the process.
        self.physics = Physics(wrapper.MjData(self.sawyer.data))
        self.camera = MovableCamera(self.physics, IMAGE_SIZE, IMAGE_SIZE)
        self.camera.set_pose(lookat=(0, 0.6, 0), distance=0.96, azimuth=180, elevation=-90)

    @property
    def handle(self) -> np.ndarray:
        """The position of the front of the drawer's handle."""
        return self.sawyer._get_pos_objects()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        model, data = self.sawyer.model, self.sawyer.data
        mujoco.mj_resetData(model, data)
        model.body("drawer").pos[0] = self.np_random.uniform(-0.1, 0.1)
        self.sawyer._reset_hand()
        model.site("goal").pos = self.handle - (0, self.task.goal, 0)
        data.joint("goal_slidey").qpos = -self.task.start
        mujoco.mj_forward(model, data)
        return self.render(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        sawyer, reward = self.sawyer, 0.0
        for _ in range(ACTION_REPEAT):
            sawyer.set_xyz_action(action[:3])
            sawyer.do_simulation([action[3], -action[3]], sawyer.frame_skip)
            mujoco.mj_forward(sawyer.model, sawyer.data)
            reach = np.linalg.norm(self.handle - sawyer.tcp_center)
            distance = abs(self.handle[1] - sawyer.model.site("goal").pos[1])
            pull = 1000 * (0.2 - distance + np.exp(-(distance**2) / 0.01) + np.exp(-(distance**2) / 0.001))
            reward += float((reach < 0.05) * max(pull, 0) - reach)
        return self.render(), reward, False, False, {"success": bool(distance <= self.task.tolerance)}

    def render(self) -> np.ndarray:  # type: ignore[override]
        return self.camera.render()[::-1].copy()  # VAI keeps OpenGL's order of rows, bottom first

    def close(self) -> None:
        self.physics.free()


for _task in TASKS:
    for _texture in (*CHECKERS, *STAND_INS):
        gym.register(
            f"Drawer{_task}-{_texture}-v0",
            entry_point=f"{__name__}:DrawerWorld",
            max_episode_steps=HORIZON // ACTION_REPEAT,
            kwargs={"task": _task, "texture": _texture},
        )
