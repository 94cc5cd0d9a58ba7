"""The notice that is written beside each dataset, so that credit and terms travel with the files."""

_SCENES = """\
The scenes are MOVi-Sphere, MOVi-A or MOVi-B as made for HopNet by Wei and Fink (2025) with Kubric
(Greff et al., 2022): https://doi.org/10.5281/zenodo.15800434
Licence: CC BY 4.0, https://creativecommons.org/licenses/by/4.0/
"""
_MESHES = """\
The meshes (assets/kubasic, and the mesh table made from them) are the KuBasic assets of Kubric
(Greff et al., 2022): https://github.com/google-research/kubric
Licence: CC BY-SA 4.0, https://creativecommons.org/licenses/by-sa/4.0/
"""
_RECIPE = "The scenes follow the recipe of HopNet (Wei and Fink, 2025) and Kubric (Greff et al., 2022).\n"

NOTICES = {
    "official": f"From the RigidFormer release, frankzydou/RigidFormer-MOVi on Hugging Face.\n\n{_SCENES}\n{_MESHES}",
    "simulated": f"Simulated again by rigidformer-jax, with the bodies in creation order.\n\n{_SCENES}\n{_MESHES}",
    "altered": f"Simulated by rigidformer-jax. This is not the MOVi benchmark.\n{_RECIPE}\n"
    f"Some meshes are the user's own, under their own terms. For those that come from KuBasic:\n{_MESHES}",
    "procedural": f"Simulated by rigidformer-jax from its own shapes (MIT licence). This is not the MOVi benchmark.\n"
    f"{_RECIPE}",
    "imported": "Imported by rigidformer-jax. The recordings and meshes keep the terms they came with.\n"
    f"\nIf they come from HopNet or KuBasic, these apply:\n\n{_SCENES}\n{_MESHES}",
}
