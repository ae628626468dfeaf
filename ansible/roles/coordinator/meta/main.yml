---
galaxy_info:
  author: The ubdiag project
  description: Found or join a cluster as a coordinator
  license: MIT OR Apache-2.0
  min_ansible_version: "2.14"
  platforms: [{name: Debian, versions: [all]}, {name: EL, versions: [all]}]
dependencies: [{role: common}]
