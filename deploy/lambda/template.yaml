# In this folder: sam build && sam deploy --guided
AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Carpool models behind a function URL

Parameters:
  ApiKeys:
    Type: String
    NoEcho: true
    MinLength: 16
    Description: Keys that callers must show, separated by commas

Resources:
  Models:
    Type: AWS::Serverless::Function
    Metadata:
      DockerContext: ../..
      Dockerfile: deploy/lambda/Dockerfile
      DockerBuildArgs:
        EXTRAS: lambda
    Properties:
      PackageType: Image
      MemorySize: 2048
      Timeout: 30
      Environment:
        Variables:
          CARPOOL_API_KEYS: !Ref ApiKeys
      FunctionUrlConfig:
        AuthType: NONE  # Carpool checks the keys.

Outputs:
  Url:
    Value: !GetAtt ModelsUrl.FunctionUrl
