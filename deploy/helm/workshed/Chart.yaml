apiVersion: v2
name: workshed
description: A self-hosted Responses API with a computer. Each container is a pod.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
