"""Which of EGL's devices is which GPU. The SAC scripts work that out for themselves."""

from sac_dmc_sar import egl_devices

EGL_CUDA_DEVICE_NV = 0x323A  # from the extension EGL_NV_device_cuda
devices = egl_devices
