---
galaxy_info:
  author: The ubdiag project
  description: The variables, and the tasks that the other roles share
  license: MIT OR Apache-2.0
  min_ansible_version: "2.14"
  platforms: [{name: Debian, versions: [all]}, {name: EL, versions: [all]}]
dependencies: []
