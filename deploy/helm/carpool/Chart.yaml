apiVersion: v2
name: carpool
description: An adaptive micro-batching inference gateway
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
