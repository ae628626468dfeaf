---
galaxy_info:
  author: The ubdiag project
  description: Take ubdiag off a host
  license: MIT OR Apache-2.0
  min_ansible_version: "2.14"
  platforms: [{name: Debian, versions: [all]}, {name: EL, versions: [all]}]
dependencies: [{role: common}]
