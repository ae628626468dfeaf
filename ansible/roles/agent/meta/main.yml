---
galaxy_info:
  author: The ubdiag project
  description: Enrol a node and run its agent
  license: MIT OR Apache-2.0
  min_ansible_version: "2.14"
  platforms: [{name: Debian, versions: [all]}, {name: EL, versions: [all]}]
dependencies: [{role: common}]
