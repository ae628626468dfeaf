---
namespace: ubdiag
name: cluster
version: 1.0.0
readme: README.md
authors: [The ubdiag project]
description: Install, upgrade and remove a ubdiag cluster
license: [MIT, Apache-2.0]
repository: ""
tags: [linux, monitoring]
build_ignore: [playbooks/roles]
